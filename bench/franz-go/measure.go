package main

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"
)

// The fields are explained in plan.rs.
type measurement struct {
	Records    uint64   `json:"records"`
	Seconds    float64  `json:"seconds"`
	CPUSeconds float64  `json:"cpu_seconds"`
	PeakRSSMb  float64  `json:"peak_rss_mb"`
	P99Ms      *float64 `json:"p99_ms"`
	Faults     uint64   `json:"faults"`
}

// measure times the pool as measure.rs times a Rust subject.
func measure(t *trial) (*measurement, error) {
	workers := t.Concurrency
	if t.CallMs == 0 {
		// Workers that never wait only get in each other's way.
		workers = runtime.GOMAXPROCS(0)
	}
	var warmUp, timed measurement
	for pass := 1; ; pass++ {
		h := newHandler(t)
		p, err := startPool(t, fmt.Sprintf("%s-%d", t.Group, pass), workers, h.call)
		if err != nil {
			return nil, err
		}
		select {
		case <-h.firstCall:
		case <-time.After(time.Minute):
			return nil, errors.New("no record came within a minute")
		}
		warmUp.watch(h, t.WarmUpSeconds)
		timed.watch(h, t.Seconds)
		timed.Faults += h.faults.Load()
		if timed.Seconds >= t.Seconds {
			timed.PeakRSSMb, err = peakRSSMb()
			return &timed, err
		}
		p.close()
	}
}

// watch adds what happens until m covers so many seconds, or the pass is over.
func (m *measurement) watch(h *handler, wantedSeconds float64) {
	if m.Seconds >= wantedSeconds || h.unfinishedKeys.Load() == 0 {
		return
	}
	h.takeLatencies()
	cpuBefore, began, handledBefore := cpuSeconds(), time.Now(), h.handled()
	select {
	case <-h.finished:
	case <-time.After(time.Duration((wantedSeconds - m.Seconds) * float64(time.Second))):
	}
	m.Records += h.handled() - handledBefore
	m.Seconds += time.Since(began).Seconds()
	m.CPUSeconds += cpuSeconds() - cpuBefore

	if latencies := h.takeLatencies(); len(latencies) > 0 {
		slices.Sort(latencies)
		m.P99Ms = new(float64(latencies[len(latencies)*99/100]) / 1000)
	}
}

func cpuSeconds() float64 {
	var usage syscall.Rusage
	// It fails only for an unknown first argument.
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return float64(usage.Utime.Nano()+usage.Stime.Nano()) / 1e9
}

// The peak in Getrusage would be the parent's, if that was larger.
func peakRSSMb() (float64, error) {
	status, err := os.ReadFile("/proc/self/status")
	if err != nil {
		return 0, err
	}
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	var kibibytes float64
	_, err = fmt.Sscan(rest, &kibibytes)
	return kibibytes * 1024 / 1e6, err
}
