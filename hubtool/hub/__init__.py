"""The Hub client, with the timeouts, retries and download checks that it lacks."""
