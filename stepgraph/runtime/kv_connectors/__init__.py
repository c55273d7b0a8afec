"""KV connectors: keeping blocks outside the cache, to fetch them instead of computing them."""
