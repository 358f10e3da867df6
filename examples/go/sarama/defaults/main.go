// A consumer group with Sarama's defaults, which calls again until the charge is accepted.
package main

import (
	"context"
	"fmt"
	"log"
	"os/signal"
	"syscall"

	"billing/billing"

	"github.com/IBM/sarama"
)

type handler struct{}

func (handler) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (handler) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (handler) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for record := range claim.Messages() {
		if !billing.Insist(session.Context(), fmt.Sprintf("%d@%d", record.Partition, record.Offset), record.Value) {
			break
		}
		session.MarkMessage(record, "")
	}
	return nil
}

func main() {
	group, err := sarama.NewConsumerGroup(billing.Brokers, billing.Group, sarama.NewConfig())
	if err != nil {
		log.Fatal(err)
	}
	defer group.Close()

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	// Consume returns at each rebalance.
	for ctx.Err() == nil {
		if err := group.Consume(ctx, []string{billing.OrdersTopic}, handler{}); err != nil {
			log.Fatalf("Kafka: %v", err)
		}
	}
}
