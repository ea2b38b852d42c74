"""Models, data readers and partitions, independent of the simulator."""
