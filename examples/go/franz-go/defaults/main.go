// A poll loop with franz-go's defaults, which calls again until the charge is accepted.
package main

import (
	"context"
	"fmt"
	"log"

	"billing/billing"

	"github.com/twmb/franz-go/pkg/kgo"
)

func main() {
	client, err := kgo.NewClient(
		kgo.SeedBrokers(billing.Brokers...),
		kgo.ConsumerGroup(billing.Group),
		kgo.ConsumeTopics(billing.OrdersTopic),
	)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	ctx := context.Background()
	for {
		fetches := client.PollFetches(ctx)
		fetches.EachError(func(_ string, _ int32, err error) { log.Printf("Kafka: %v", err) })
		for record := range fetches.RecordsAll() {
			billing.Insist(ctx, fmt.Sprintf("%d@%d", record.Partition, record.Offset), record.Value)
		}
	}
}
