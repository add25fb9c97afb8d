"""The folders that Tilewright writes for users to ship."""
