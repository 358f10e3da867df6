// Package billing charges an order through the payment API.
package billing

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"net/http"
	"os"
	"strconv"
	"strings"
	"time"
)

var (
	Brokers       = strings.Split(os.Getenv("BROKERS"), ",")
	Group         = os.Getenv("GROUP")
	OrdersTopic   = os.Getenv("ORDERS_TOPIC")
	RejectedTopic = os.Getenv("REJECTED_TOPIC")

	client      = http.Client{Timeout: 10 * time.Second}
	errRejected = errors.New("rejected")
)

type order struct {
	ID    string `json:"id"`
	Cents int    `json:"cents"`
}

func parse(value []byte) (parsed order, err error) {
	if json.Unmarshal(value, &parsed) != nil || parsed.ID == "" {
		err = fmt.Errorf("%w: not an order", errRejected)
	}
	return parsed, err
}

// charge makes one call, and says how long to wait before another.
func charge(o order) (time.Duration, error) {
	body, err := json.Marshal(map[string]any{"order": o.ID, "cents": o.Cents})
	if err != nil {
		return time.Second, err
	}
	response, err := client.Post(os.Getenv("API")+"/charges", "application/json", bytes.NewReader(body))
	if err != nil {
		return time.Second, err
	}
	defer response.Body.Close()
	switch status := response.StatusCode; {
	case status/100 == 2:
		return 0, nil
	case status == 400 || status == 422:
		return time.Second, fmt.Errorf("%w: status %d", errRejected, status)
	default:
		seconds, _ := strconv.Atoi(response.Header.Get("Retry-After"))
		return time.Duration(min(max(seconds, 1), 60)) * time.Second, fmt.Errorf("status %d", status)
	}
}

// Insist calls until the charge is accepted. It is false if ctx ended first.
func Insist(ctx context.Context, place string, value []byte) bool {
	o, err := parse(value)
	if err != nil {
		log.Printf("%s skipped: %v", place, err)
		return true
	}
	return retry(ctx, place, func() (time.Duration, error) {
		_, err := charge(o)
		return time.Second, err
	})
}

// Settle calls until the order is charged or dead-lettered. It is false if ctx ended first.
func Settle(ctx context.Context, place string, value []byte, deadLetter func() error) bool {
	return retry(ctx, place, func() (time.Duration, error) {
		wait := time.Second
		o, err := parse(value)
		if err == nil {
			wait, err = charge(o)
		}
		if errors.Is(err, errRejected) {
			log.Printf("%s %v", place, err)
			err = deadLetter()
		}
		return wait, err
	})
}

func retry(ctx context.Context, place string, attempt func() (time.Duration, error)) bool {
	for ctx.Err() == nil {
		wait, err := attempt()
		if err == nil {
			log.Printf("%s finished", place)
			return true
		}
		log.Printf("%s failed: %v", place, err)
		select {
		case <-time.After(wait):
		case <-ctx.Done():
		}
	}
	return false
}
