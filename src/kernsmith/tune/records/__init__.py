"""What was measured: records, the database that keeps them, and finding the one that suits a task."""
