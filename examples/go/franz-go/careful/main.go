// franz-go's own commits are safe: they cover only what was polled before the latest poll. This
// adds a dead-letter topic, and a last commit on SIGTERM.
package main

import (
	"context"
	"fmt"
	"log"
	"os/signal"
	"syscall"

	"billing/billing"

	"github.com/twmb/franz-go/pkg/kgo"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	client, err := kgo.NewClient(
		kgo.ConsumeTopics(billing.OrdersTopic),
		kgo.ConsumerGroup(billing.Group),
		kgo.DefaultProduceTopic(billing.RejectedTopic),
		kgo.SeedBrokers(billing.Brokers...),
	)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	for ctx.Err() == nil {
		// A rebalance does not wait for the loop, so all that is in hand may be repeated elsewhere.
		fetches := client.PollRecords(ctx, 1)
		if err := fetches.Err(); err != nil && ctx.Err() == nil {
			log.Printf("Kafka: %v", err)
		}
		for record := range fetches.RecordsAll() {
			deadLetter := func() error {
				return client.ProduceSync(ctx, kgo.KeySliceRecord(record.Key, record.Value)).FirstErr()
			}
			place := fmt.Sprintf("%d@%d", record.Partition, record.Offset)
			if !billing.Settle(ctx, place, record.Value, deadLetter) {
				return
			}
		}
	}
	if err := client.CommitUncommittedOffsets(context.Background()); err != nil {
		log.Printf("the last commit failed: %v", err)
	}
}
