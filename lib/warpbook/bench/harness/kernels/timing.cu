// Keeps the stream busy while the host queues the call to be timed. It ends by itself, so a call
// that waits for the device cannot deadlock behind it.
__global__ void __launch_bounds__(32) hold(long long nanoseconds) {
  long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  } while (now - start < nanoseconds);
}
