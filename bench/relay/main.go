// Measures the relay against a direct HTTP load on the same service, and with several members.
// docs/benchmarks.md has the method. It reads memory from /proc, and so needs Linux.
package main

import (
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"syscall"
	"time"
)

const (
	recordBytes = 100
	records     = 200_000
	warmUp      = time.Second
)

var (
	binary = flag.String("binary", "../../target/release/retry-lab", "the retry-lab to measure")
	broker = flag.String("bootstrap-server", os.Getenv("TEST_BOOTSTRAP_SERVER"), "a Kafka to leave a topic on")
	rounds = flag.Int("rounds", 3, "of each measurement")
	window = flag.Duration("window", 2*time.Second, "for which calls are counted")
	part   = flag.String("part", "all", "direct, members or all")
	direct = flag.Bool("be-direct-load", false, "for the process that this one starts")
)

// A load is what the service is put under.
type load struct {
	latency     time.Duration
	concurrency int
	isSecure    bool
	// 0 stands for the direct load.
	members int
}

type result struct {
	callsPerSecond, peakMB float64
}

func main() {
	flag.Parse()
	if *direct {
		loadDirectly()
	}
	if *broker == "" || *rounds < 1 || !slices.Contains([]string{"direct", "members", "all"}, *part) {
		flag.Usage()
		os.Exit(2)
	}
	topic := fmt.Sprintf("bench-relay-%08x", rand.Uint32())
	check(start([]string{*binary, "service", "producer"}, map[string]any{
		"KAFKA_TOPIC": topic, "KAFKA_PARTITION": 12, "KEY_COUNT": 10_000, "RUST_LOG": "error",
		"RECORD_COUNT": records, "RECORD_BYTES": recordBytes, "RECORDS_PER_SECOND": 1_000_000,
	}).Wait())
	if *part != "members" {
		compareWithDirect(topic)
	}
	if *part != "direct" {
		addMembers(topic)
	}
}

func compareWithDirect(topic string) {
	fmt.Println("| 10 ms calls | at once | direct calls/s | relay calls/s | ratio | direct MB | relay MB |")
	fmt.Println("|---|--:|--:|--:|--:|--:|--:|")
	for _, concurrency := range []int{64, 256} {
		for _, scheme := range []string{"HTTP", "HTTPS"} {
			alone := load{10 * time.Millisecond, concurrency, scheme == "HTTPS", 0}
			relayed := alone
			relayed.members = 1
			r := medians(topic, alone, relayed)
			fmt.Printf("| %s | %d | %.0f | %.0f | %.2f | %.0f | %.0f |\n", scheme, concurrency,
				r[0].callsPerSecond, r[1].callsPerSecond, r[1].callsPerSecond/r[0].callsPerSecond,
				r[0].peakMB, r[1].peakMB)
		}
	}
	fmt.Println()
}

func addMembers(topic string) {
	fmt.Println("| members, 200 ms calls | calls/s | times one member's | MB of the largest |")
	fmt.Println("|--:|--:|--:|--:|")
	var loads []load
	for _, members := range []int{1, 2, 4} {
		loads = append(loads, load{200 * time.Millisecond, 64, false, members})
	}
	results := medians(topic, loads...)
	for index, r := range results {
		fmt.Printf("| %d | %.0f | %.2f | %.0f |\n",
			loads[index].members, r.callsPerSecond, r.callsPerSecond/results[0].callsPerSecond, r.peakMB)
	}
}

// medians takes the loads in turn in each round, so that a noisy minute falls on all of them.
func medians(topic string, loads ...load) (results []result) {
	rates, peaks := make([][]float64, len(loads)), make([][]float64, len(loads))
	for range *rounds {
		for index, l := range loads {
			r := measure(topic, l)
			rates[index], peaks[index] = append(rates[index], r.callsPerSecond), append(peaks[index], r.peakMB)
		}
	}
	median := func(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }
	for index := range loads {
		results = append(results, result{median(rates[index]), median(peaks[index])})
	}
	return results
}

func measure(topic string, l load) (r result) {
	folder, err := os.MkdirTemp("", "bench-relay")
	check(err)
	defer os.RemoveAll(folder)
	s := startService(l.latency, l.isSecure, folder)
	defer s.Close()

	command, group := []string{*binary, "service", "resilient-consumer"}, fmt.Sprint(topic, "-", rand.Uint32())
	if l.members == 0 {
		command = []string{os.Args[0], "-be-direct-load"}
	}
	var callers []*exec.Cmd
	for number := range max(l.members, 1) {
		caller := start(command, map[string]any{
			"KAFKA_TOPIC": topic, "KAFKA_GROUP_ID": group, "CONCURRENCY": l.concurrency,
			"KAFKA_EXTERNAL_SERVICE_URL": s.URL, "SERVICE_CA_FILE": s.caFile, "SERVICE_HEADER_X_CALLER": number,
			"KAFKA_HEARTBEAT_INTERVAL_MS": 500, "METRICS_ADDR": "127.0.0.1:0",
			"RUST_LOG": "warn",
		})
		defer caller.Wait()
		defer caller.Process.Signal(syscall.SIGTERM)
		callers = append(callers, caller)
	}
	for deadline := time.Now().Add(time.Minute); s.countCallers() < len(callers); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			log.Panicf("only %d of %d processes have called", s.countCallers(), len(callers))
		}
	}
	time.Sleep(warmUp)
	before, started := s.calls.Load(), time.Now()
	time.Sleep(*window)
	r.callsPerSecond = float64(s.calls.Load()-before) / time.Since(started).Seconds()
	if l.members > 0 && s.calls.Load() > records*3/4 {
		log.Panic("the backlog is nearly used up: choose a shorter -window")
	}
	for _, caller := range callers {
		r.peakMB = max(r.peakMB, peakMB(caller))
	}
	return r
}

func start(arguments []string, variables map[string]any) *exec.Cmd {
	command := exec.Command(arguments[0], arguments[1:]...)
	command.Env = []string{"KAFKA_BOOTSTRAP_SERVER=" + *broker}
	for name, value := range variables {
		command.Env = append(command.Env, fmt.Sprint(name, "=", value))
	}
	command.Stdout, command.Stderr = os.Stderr, os.Stderr
	check(command.Start())
	return command
}

func peakMB(command *exec.Cmd) float64 {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", command.Process.Pid))
	check(err)
	found := regexp.MustCompile(`VmHWM:\s*(\d+)`).FindSubmatch(status)
	if found == nil {
		log.Panicf("%s has exited", command)
	}
	kibibytes, err := strconv.Atoi(string(found[1]))
	check(err)
	return float64(kibibytes) * 1024 / 1e6
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}
