package main

import (
	"context"
	"log"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

const (
	maxBufferedRecords = 100_000
	maxPollRecords     = 30_000
	// Beyond this many keys in a partition, the idle ones are forgotten.
	maxKnownKeys = 2 * (maxBufferedRecords + maxPollRecords)
)

// pool runs a handler on many workers, at least once and in key order. Each key has a queue of its
// own, so no key waits behind another, and a key that waits for its retry holds no worker.
type pool struct {
	client  *kgo.Client
	handle  func(value []byte) bool
	backoff time.Duration

	// Only the poll loop and the rebalance callbacks use this, and the client keeps them apart.
	partitions map[int32]*partition
	// Keys with records and no worker. It has room for one key per record, so no send blocks.
	ready    chan *keyQueue
	buffered atomic.Int64
	hasRoom  chan struct{}

	stop    context.CancelFunc
	polling sync.WaitGroup
}

type partition struct {
	keys    map[string]*keyQueue
	revoked atomic.Bool

	mu     sync.Mutex
	chunks []*chunk
}

// chunk is what one poll brought for one partition. It is committed when it, and all before it, are finished.
type chunk struct {
	last       *kgo.Record
	unfinished atomic.Int64
}

type task struct {
	record *kgo.Record
	chunk  *chunk
}

type keyQueue struct {
	partition *partition
	// The tasks that the key's worker has taken, of which the first `done` are finished.
	taken []task
	done  int

	mu      sync.Mutex
	waiting []task
	// The key is ready, with a worker, or in its backoff.
	active bool
}

func startPool(t *trial, group string, workers int, handle func([]byte) bool) (*pool, error) {
	p := &pool{
		handle:     handle,
		backoff:    time.Duration(t.BackoffMs) * time.Millisecond,
		partitions: map[int32]*partition{},
		ready:      make(chan *keyQueue, maxBufferedRecords+maxPollRecords+workers),
		hasRoom:    make(chan struct{}, 1),
	}
	client, err := kgo.NewClient(
		kgo.SeedBrokers(t.BootstrapServer),
		kgo.ConsumerGroup(group),
		kgo.ConsumeTopics(t.Topic),
		kgo.FetchMaxWait(10*time.Millisecond),
		kgo.AutoCommitMarks(),
		kgo.AutoCommitInterval(time.Second),
		kgo.BlockRebalanceOnPoll(),
		kgo.OnPartitionsLost(p.forget),
		kgo.OnPartitionsRevoked(func(ctx context.Context, client *kgo.Client, revoked map[string][]int32) {
			p.forget(ctx, client, revoked)
			if err := client.CommitMarkedOffsets(ctx); err != nil {
				log.Print(err)
			}
		}),
	)
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	p.client, p.stop = client, stop
	for range workers {
		go func() {
			for queue := range p.ready {
				p.work(queue)
			}
		}()
	}
	p.polling.Go(func() { p.poll(ctx) })
	return p, nil
}

// close is for a pool that has finished its records. Its idle workers stay until the process ends.
func (p *pool) close() {
	p.stop()
	p.polling.Wait()
	p.client.Close()
}

func (p *pool) forget(_ context.Context, _ *kgo.Client, gone map[string][]int32) {
	for _, numbers := range gone {
		for _, number := range numbers {
			if part := p.partitions[number]; part != nil {
				part.revoked.Store(true)
				delete(p.partitions, number)
			}
		}
	}
}

func (p *pool) poll(ctx context.Context) {
	for ctx.Err() == nil {
		if p.buffered.Load() >= maxBufferedRecords {
			select {
			case <-p.hasRoom:
			case <-ctx.Done():
			}
			continue
		}
		fetches := p.client.PollRecords(ctx, maxPollRecords)
		if err := fetches.Err(); err != nil && ctx.Err() == nil {
			log.Print(err)
		}
		fetches.EachPartition(p.enqueue)
		p.client.AllowRebalance()
	}
}

func (p *pool) enqueue(fetched kgo.FetchTopicPartition) {
	records := fetched.Records
	if len(records) == 0 {
		return
	}
	part := p.partitions[fetched.Partition]
	if part == nil {
		part = &partition{keys: map[string]*keyQueue{}}
		p.partitions[fetched.Partition] = part
	}
	if len(part.keys) > maxKnownKeys {
		maps.DeleteFunc(part.keys, func(_ string, queue *keyQueue) bool {
			queue.mu.Lock()
			defer queue.mu.Unlock()
			return !queue.active
		})
	}
	polled := &chunk{last: records[len(records)-1]}
	polled.unfinished.Store(int64(len(records)))
	p.buffered.Add(int64(len(records)))
	part.mu.Lock()
	part.chunks = append(part.chunks, polled)
	part.mu.Unlock()

	// Keys are handed over at the end, so that a worker gets all of a key's new records at once.
	var woken []*keyQueue
	for _, record := range records {
		queue := part.keys[string(record.Key)]
		if queue == nil {
			queue = &keyQueue{partition: part}
			part.keys[string(record.Key)] = queue
		}
		queue.mu.Lock()
		queue.waiting = append(queue.waiting, task{record, polled})
		if !queue.active {
			queue.active = true
			woken = append(woken, queue)
		}
		queue.mu.Unlock()
	}
	for _, queue := range woken {
		p.ready <- queue
	}
}

// work handles what a key has waiting, or goes on after its backoff, and then gives the key up.
func (p *pool) work(queue *keyQueue) {
	if len(queue.taken) == 0 {
		queue.mu.Lock()
		queue.taken, queue.waiting = queue.waiting, queue.taken
		queue.mu.Unlock()
	}
	for ; queue.done < len(queue.taken); queue.done++ {
		next := queue.taken[queue.done]
		if !queue.partition.revoked.Load() && !p.handle(next.record.Value) {
			time.AfterFunc(p.backoff, func() { p.ready <- queue })
			return
		}
		p.finish(queue.partition, next.chunk)
	}
	clear(queue.taken)
	queue.taken, queue.done = queue.taken[:0], 0

	queue.mu.Lock()
	hasMore := len(queue.waiting) > 0
	queue.active = hasMore
	queue.mu.Unlock()
	if hasMore {
		p.ready <- queue
	}
}

func (p *pool) finish(part *partition, polled *chunk) {
	if p.buffered.Add(-1) == maxBufferedRecords-1 {
		select {
		case p.hasRoom <- struct{}{}:
		default:
		}
	}
	if polled.unfinished.Add(-1) > 0 {
		return
	}
	part.mu.Lock()
	defer part.mu.Unlock()
	for len(part.chunks) > 0 && part.chunks[0].unfinished.Load() == 0 && !part.revoked.Load() {
		p.client.MarkCommitRecords(part.chunks[0].last)
		part.chunks[0], part.chunks = nil, part.chunks[1:]
	}
}
