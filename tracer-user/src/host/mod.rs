//! This machine: agents, clocks, processes, containers and jobs, GPU events.
