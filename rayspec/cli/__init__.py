"""The `rayspec` command. Each command imports torch and Ray only when it runs."""
