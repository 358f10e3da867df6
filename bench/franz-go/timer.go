package main

import (
	"log"
	"os"
	"sync"
	"syscall"
	"time"
	"unsafe"
)

// timer ends each wait on a whole millisecond, as Tokio's does, so that calls are equally long in
// all languages. Go's own timers fire up to a millisecond late, which would cost this peer a fifth
// of its rate on 1 ms calls.
type timer struct {
	start time.Time

	mu sync.Mutex
	// Each is closed at its millisecond since the start.
	alarms map[int64]chan struct{}
}

var sharedTimer = sync.OnceValue(func() *timer {
	const monotonic = 1
	t := &timer{start: time.Now(), alarms: map[int64]chan struct{}{}}
	interval := syscall.NsecToTimespec(int64(time.Millisecond))
	schedule := [2]syscall.Timespec{interval, interval}
	fd, _, errno := syscall.Syscall(syscall.SYS_TIMERFD_CREATE, monotonic, syscall.O_NONBLOCK, 0)
	if errno == 0 {
		_, _, errno = syscall.Syscall6(syscall.SYS_TIMERFD_SETTIME, fd, 0, uintptr(unsafe.Pointer(&schedule)), 0, 0, 0)
	}
	if errno != 0 {
		log.Fatal("timerfd: ", errno)
	}
	go t.ring(os.NewFile(fd, "timerfd"))
	return t
})

func (t *timer) sleep(millis int64) {
	end := time.Since(t.start).Milliseconds() + millis + 1
	t.mu.Lock()
	alarm := t.alarms[end]
	if alarm == nil {
		alarm = make(chan struct{})
		t.alarms[end] = alarm
	}
	t.mu.Unlock()
	<-alarm
}

func (t *timer) ring(ticks *os.File) {
	var count [8]byte
	for {
		if _, err := ticks.Read(count[:]); err != nil {
			log.Fatal(err)
		}
		now := time.Since(t.start).Milliseconds()
		t.mu.Lock()
		for end, alarm := range t.alarms {
			if end <= now {
				close(alarm)
				delete(t.alarms, end)
			}
		}
		t.mu.Unlock()
	}
}
