"""What every route shares: access, request bodies, error replies and the schema."""
