"""An opened input: its selected columns, filtered rows, partitions, targets and groups."""
