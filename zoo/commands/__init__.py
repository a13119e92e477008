"""What a user calls, with the options, displays and plots that go with it."""
