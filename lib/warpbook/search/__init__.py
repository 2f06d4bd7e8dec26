"""What exact search, k-means and the indexes share: vectors and metrics, filters, ranges, results and merging."""
