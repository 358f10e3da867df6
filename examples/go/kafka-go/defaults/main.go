// A reader with kafka-go's defaults, which calls again until the charge is accepted.
package main

import (
	"context"
	"fmt"
	"log"

	"billing/billing"

	"github.com/segmentio/kafka-go"
)

func main() {
	ctx := context.Background()
	reader := kafka.NewReader(kafka.ReaderConfig{
		Brokers: billing.Brokers,
		GroupID: billing.Group,
		Topic:   billing.OrdersTopic,
	})
	for {
		record, err := reader.ReadMessage(ctx)
		if err != nil {
			log.Printf("Kafka: %v", err)
			continue
		}
		billing.Insist(ctx, fmt.Sprintf("%d@%d", record.Partition, record.Offset), record.Value)
	}
}
