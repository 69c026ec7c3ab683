"""What the tests and the benchmarks share: rank processes, random inputs, and ways to watch a rank."""
