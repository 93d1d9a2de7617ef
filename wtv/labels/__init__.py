"""What is known of each problem: joining, variables, families and groups."""
