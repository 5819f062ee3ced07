//! One process, read-only: libraries, queues, signals, code objects, threads.
