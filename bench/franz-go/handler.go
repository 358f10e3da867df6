package main

import (
	"encoding/binary"
	"sync"
	"sync/atomic"
	"time"
)

// A key's state has a cache line to itself, since neighbouring keys run on other threads.
type keyState struct {
	next     atomic.Uint64
	attempt  uint64
	computed uint64
	_        [40]byte
}

// handler does what handler.rs does, for one pass over the topic.
type handler struct {
	trial               *trial
	keys                []keyState
	begin               sync.Once
	firstCall, finished chan struct{}
	unfinishedKeys      atomic.Int64
	faults              atomic.Uint64

	mu                sync.Mutex
	latenciesInMicros []int64
	queueEnd          time.Time
}

func newHandler(t *trial) *handler {
	h := &handler{
		trial:     t,
		keys:      make([]keyState, t.Keys),
		firstCall: make(chan struct{}),
		finished:  make(chan struct{}),
	}
	for index := range h.keys {
		h.keys[index].next.Store(uint64(index))
		if uint64(index) < t.Records && !h.isBad(uint64(index)) {
			h.unfinishedKeys.Add(1)
		}
	}
	return h
}

func (h *handler) isBad(number uint64) bool {
	return h.trial.HasBadRecords && number%100 == 0
}

// waitInQueue says whether the overloaded service answered within the timeout.
func (h *handler) waitInQueue(o *overload) bool {
	call := time.Duration(h.trial.CallMs) * time.Millisecond
	spacing := call / time.Duration(o.Workers)
	h.mu.Lock()
	now := time.Now()
	wait := call
	if h.queueEnd.After(now) {
		wait = max(call, h.queueEnd.Sub(now)+spacing)
	}
	isRefused := wait > call+spacing*time.Duration(o.Queue)
	if !isRefused {
		h.queueEnd = now.Add(wait)
	}
	h.mu.Unlock()
	if isRefused {
		return false
	}
	sharedTimer().sleep(min(wait.Milliseconds(), o.TimeoutMs))
	return wait.Milliseconds() < o.TimeoutMs
}

// call says whether the call succeeded.
func (h *handler) call(value []byte) bool {
	t := h.trial
	if t.Overload != nil {
		if !h.waitInQueue(t.Overload) {
			return false
		}
	} else if t.CallMs > 0 {
		sharedTimer().sleep(t.CallMs)
	}
	h.begin.Do(func() { close(h.firstCall) })
	number := binary.BigEndian.Uint64(value)
	if h.isBad(number) {
		return false
	}
	key := &h.keys[number%t.Keys]
	if t.CPUSteps > 0 {
		key.computed = compute(number, t.CPUSteps)
	}
	if number != key.next.Load() {
		h.faults.Add(1)
	}
	if t.FailurePercent > 0 && (mix(mix(number*64+key.attempt))>>33)%100 < t.FailurePercent {
		key.attempt++
		return false
	}
	key.next.Store(number + t.Keys)
	key.attempt = 0
	if t.Steady {
		latency := time.Now().UnixMicro() - int64(binary.BigEndian.Uint64(value[8:]))
		h.mu.Lock()
		h.latenciesInMicros = append(h.latenciesInMicros, latency)
		h.mu.Unlock()
	}
	if number+t.Keys >= t.Records && h.unfinishedKeys.Add(-1) == 0 {
		close(h.finished)
	}
	return true
}

func (h *handler) handled() (records uint64) {
	for index := range h.keys {
		records += h.keys[index].next.Load() / h.trial.Keys
	}
	return records
}

func (h *handler) takeLatencies() (taken []int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	taken, h.latenciesInMicros = h.latenciesInMicros, nil
	return taken
}

func compute(bits uint64, steps int) uint64 {
	for range steps {
		bits = mix(bits)
	}
	return bits
}

func mix(bits uint64) uint64 {
	return (bits ^ bits>>32) * 0x9E3779B97F4A7C15
}
