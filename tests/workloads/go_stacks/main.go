// For each name in os.Args[2:], spends os.Args[1] milliseconds of CPU time in that kind of frame.
package main

// void call_c(void); void call_back(void);
import "C"

import (
	"os"
	"runtime"
	"strconv"
	"syscall"
	"time"
)

var sink int
var source, destination = make([]byte, 1<<20), make([]byte, 1<<20)

func addInlined(value int) { sink += value * value }

//go:noinline
func spinInLeaf() {
	for index := 0; index < 1000000; index++ {
		addInlined(index)
	}
}

//go:noinline
func copyBytes() { copy(destination, source) }

//go:noinline
func callC() { C.call_c() }

//go:noinline
func callThroughC() { C.call_back() }

//export spinInCallback
func spinInCallback() { spinInLeaf() }

//go:noinline
func readClock() {
	for index := 0; index < 10000; index++ {
		sink += time.Now().Nanosecond()
	}
}

//go:noinline
func useSystemStack() {
	var statistics runtime.MemStats
	for index := 0; index < 100; index++ {
		runtime.ReadMemStats(&statistics)
	}
}

//go:noinline
func recurse(depth int) int {
	var padding [512]int
	if padding[depth] = depth; depth > 0 {
		return recurse(depth-1) + padding[sink&1]
	}
	return 0
}

//go:noinline
func growStack() {
	done := make(chan int)
	go func() { done <- recurse(50) }()
	<-done
}

//go:noinline
func yieldProcessor() {
	for index := 0; index < 1000; index++ {
		runtime.Gosched()
	}
}

//go:noinline
func raiseSignals() {
	for index := 0; index < 100; index++ {
		syscall.Tgkill(os.Getpid(), syscall.Gettid(), syscall.SIGURG)
	}
}

func getCPUMilliseconds() int {
	var usage syscall.Rusage
	syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return int((usage.Utime.Nano() + usage.Stime.Nano()) / 1e6)
}

func main() {
	workloads := map[string]func(){
		"leaf": spinInLeaf, "memmove": copyBytes, "cgo": callC, "callback": callThroughC, "vdso": readClock,
		"systemstack": useSystemStack, "morestack": growStack, "mcall": yieldProcessor, "signal": raiseSignals,
	}
	milliseconds, _ := strconv.Atoi(os.Args[1])
	for _, name := range os.Args[2:] {
		for end := getCPUMilliseconds() + milliseconds; getCPUMilliseconds() < end; {
			workloads[name]()
		}
	}
}
