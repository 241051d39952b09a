"""Where shardir meets torch: dtypes, nested batches, and every private torch API."""
