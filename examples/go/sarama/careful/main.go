// Sarama commits only what is marked, and sends heartbeats by itself. This adds a dead-letter
// topic, and joins again after an error.
package main

import (
	"context"
	"fmt"
	"log"
	"os/signal"
	"syscall"
	"time"

	"billing/billing"

	"github.com/IBM/sarama"
)

type handler struct{ producer sarama.SyncProducer }

func (handler) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (handler) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (h handler) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for record := range claim.Messages() {
		deadLetter := func() error {
			_, _, err := h.producer.SendMessage(&sarama.ProducerMessage{
				Topic: billing.RejectedTopic,
				Key:   sarama.ByteEncoder(record.Key),
				Value: sarama.ByteEncoder(record.Value),
			})
			return err
		}
		place := fmt.Sprintf("%d@%d", record.Partition, record.Offset)
		if !billing.Settle(session.Context(), place, record.Value, deadLetter) {
			break
		}
		session.MarkMessage(record, "")
	}
	return nil
}

func main() {
	config := sarama.NewConfig()
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	// The default waits for the leader alone, which may die with the only copy.
	config.Producer.RequiredAcks = sarama.WaitForAll
	config.Producer.Return.Successes = true
	producer, err := sarama.NewSyncProducer(billing.Brokers, config)
	if err != nil {
		log.Fatal(err)
	}
	defer producer.Close()
	group, err := sarama.NewConsumerGroup(billing.Brokers, billing.Group, config)
	if err != nil {
		log.Fatal(err)
	}
	defer group.Close()

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	for ctx.Err() == nil {
		// It gives up when no broker answers for about a second.
		if err := group.Consume(ctx, []string{billing.OrdersTopic}, handler{producer}); err != nil {
			log.Printf("Kafka: %v", err)
			time.Sleep(time.Second)
		}
	}
}
