"""What runners are given and ask for: jobs, batches, slots to write, and direct transfers."""
