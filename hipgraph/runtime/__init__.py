"""From a graph to a plan that runs: discovery, selection, memory, and calls."""
