// A Reader in a group commits before ReadMessage returns, and even CommitMessages may move another
// member's partition back. A generation's own commit is refused once a rebalance has ended it.
package main

import (
	"context"
	"fmt"
	"log"
	"os/signal"
	"syscall"
	"time"

	"billing/billing"

	"github.com/segmentio/kafka-go"
)

var deadLetters = &kafka.Writer{
	Addr:  kafka.TCP(billing.Brokers...),
	Topic: billing.RejectedTopic,
	// The default waits for no acknowledgement, and so sees no refusal.
	RequiredAcks: kafka.RequireAll,
}

// consume returns when the generation ends, and ends it by returning.
func consume(ctx context.Context, generation *kafka.Generation, assigned kafka.PartitionAssignment) error {
	reader := kafka.NewReader(kafka.ReaderConfig{
		Brokers:   billing.Brokers,
		Topic:     billing.OrdersTopic,
		Partition: assigned.ID,
		// Close waits for the fetch, and the rebalance for that. The default is 10 s.
		MaxWait: time.Second,
	})
	defer reader.Close()
	if err := reader.SetOffset(assigned.Offset); err != nil {
		return err
	}
	for {
		record, err := reader.FetchMessage(ctx)
		if err != nil {
			return err
		}
		deadLetter := func() error {
			return deadLetters.WriteMessages(ctx, kafka.Message{Key: record.Key, Value: record.Value})
		}
		if !billing.Settle(ctx, fmt.Sprintf("%d@%d", record.Partition, record.Offset), record.Value, deadLetter) {
			return ctx.Err()
		}
		next := map[string]map[int]int64{record.Topic: {record.Partition: record.Offset + 1}}
		if err := generation.CommitOffsets(next); err != nil {
			return err
		}
	}
}

func main() {
	group, err := kafka.NewConsumerGroup(kafka.ConsumerGroupConfig{
		ID:      billing.Group,
		Brokers: billing.Brokers,
		Topics:  []string{billing.OrdersTopic},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer group.Close()

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	for ctx.Err() == nil {
		generation, err := group.Next(ctx)
		if err != nil {
			log.Printf("Kafka: %v", err)
			continue
		}
		for _, assigned := range generation.Assignments[billing.OrdersTopic] {
			generation.Start(func(ctx context.Context) {
				log.Printf("partition %d: %v", assigned.ID, consume(ctx, generation, assigned))
			})
		}
	}
}
