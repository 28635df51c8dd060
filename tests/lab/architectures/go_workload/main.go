// For each name in os.Args[2:], spends os.Args[1] milliseconds of CPU time in that kind of frame.
package main

import (
	"os"
	"runtime"
	"sort"
	"strconv"
	"syscall"
)

var sink int
var source, destination = make([]byte, 1<<18), make([]byte, 1<<18)

//go:noinline
func spinInLeaf(iterationCount int) {
	for index := 0; index < iterationCount; index++ {
		sink += index
	}
}

//go:noinline
func runLeaf() { spinInLeaf(100000) }

//go:noinline
func runCopy() { copy(destination, source) }

//go:noinline
func callWithSmallFrame() { spinInLeaf(1) }

//go:noinline
func callWithLargeFrame(index int) {
	var padding [48]int
	padding[index&31] = index
	callWithSmallFrame()
	sink += padding[sink&31]
}

// Much of its time is in prologues and epilogues.
//
//go:noinline
func runCalls() {
	for index := 0; index < 10000; index++ {
		callWithLargeFrame(index)
	}
}

//go:noinline
func recurse(depth int) {
	var padding [128]int
	if padding[depth] = depth; depth > 0 {
		recurse(depth - 1)
	} else {
		spinInLeaf(100000)
	}
	sink += padding[sink&1]
}

// Its stack of 100 KiB is larger than a copy.
//
//go:noinline
func runRecursion() { recurse(99) }

var values = make([]int, 1000)

//go:noinline
func runSort() {
	for index := range values {
		values[index] = index * 7919 % len(values)
	}
	sort.Slice(values, func(first, second int) bool { return values[first] < values[second] })
}

//go:noinline
func runSystemStack() {
	var statistics runtime.MemStats
	for index := 0; index < 20; index++ {
		runtime.ReadMemStats(&statistics)
	}
}

func getCPUMilliseconds() int {
	var usage syscall.Rusage
	syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return int((usage.Utime.Nano() + usage.Stime.Nano()) / 1e6)
}

func main() {
	workloads := map[string]func(){
		"leaf": runLeaf, "copy": runCopy, "calls": runCalls, "recursion": runRecursion, "sort": runSort,
		"systemstack": runSystemStack,
	}
	milliseconds, _ := strconv.Atoi(os.Args[1])
	for _, name := range os.Args[2:] {
		for end := getCPUMilliseconds() + milliseconds; getCPUMilliseconds() < end; {
			workloads[name]()
		}
	}
}
