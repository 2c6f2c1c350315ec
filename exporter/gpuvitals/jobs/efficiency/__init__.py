"""What a job gets done with its time: goodput, throughput and the use of its GPUs."""
