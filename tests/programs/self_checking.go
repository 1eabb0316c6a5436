// Goroutines that grow their stacks, panic and recover, and check blocks from C's malloc.
// Prints `intact` once its input closes. PAUSE_SCALE lengthens its pauses, for an emulator.
package main

// #include <stdlib.h>
import "C"

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
	"time"
	"unsafe"
)

func descend(depth, size int) {
	pointer := C.malloc(C.size_t(size))
	block, expected := unsafe.Slice((*byte)(pointer), size), bytes.Repeat([]byte{byte(depth)}, size)
	copy(block, expected)
	defer func() {
		if !bytes.Equal(block, expected) {
			os.Exit(3)
		}
		C.free(pointer)
	}()
	if depth == 0 {
		panic(size)
	}
	descend(depth-1, size+7)
}

func work(size int) {
	defer func() {
		if recover() != size+7*20 {
			os.Exit(4)
		}
	}()
	descend(20, size)
}

func main() {
	pause := 10 * time.Millisecond
	if scale, err := strconv.Atoi(os.Getenv("PAUSE_SCALE")); err == nil {
		pause *= time.Duration(scale)
	}
	go func() {
		for round := 0; ; round++ {
			go work(1 + round%900)
			time.Sleep(pause)
		}
	}()
	fmt.Println("ready")
	os.Stdin.Read(make([]byte, 1))
	fmt.Println("intact")
}
