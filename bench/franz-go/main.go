// Runs the trial in its one argument on franz-go, and prints the measurement. Both are JSON.
package main

import (
	"encoding/json"
	"log"
	"os"
	"runtime/debug"
)

// The fields are explained in plan.rs.
type trial struct {
	BootstrapServer string    `json:"bootstrap_server"`
	Topic           string    `json:"topic"`
	Group           string    `json:"group"`
	Records         uint64    `json:"records"`
	Seconds         float64   `json:"seconds"`
	WarmUpSeconds   float64   `json:"warm_up_seconds"`
	CallMs          int64     `json:"call_ms"`
	CPUSteps        int       `json:"cpu_steps"`
	FailurePercent  uint64    `json:"failure_percent"`
	Steady          bool      `json:"steady"`
	HasBadRecords   bool      `json:"has_bad_records"`
	Overload        *overload `json:"overload"`
	Keys            uint64    `json:"keys"`
	Concurrency     int       `json:"concurrency"`
	BackoffMs       int64     `json:"backoff_ms"`
}

type overload struct {
	Workers   int64 `json:"workers"`
	Queue     int64 `json:"queue"`
	TimeoutMs int64 `json:"timeout_ms"`
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: franz-go TRIAL_AS_JSON")
	}
	var t trial
	if err := json.Unmarshal([]byte(os.Args[1]), &t); err != nil {
		log.Fatal(err)
	}
	// Fewer collections, for a heap of about the size that the Java peers get.
	debug.SetGCPercent(400)
	timed, err := measure(&t)
	if err == nil {
		err = json.NewEncoder(os.Stdout).Encode(timed)
	}
	if err != nil {
		log.Fatal(err)
	}
}
