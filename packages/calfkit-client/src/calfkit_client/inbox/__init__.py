"""Reading the topic that runs report to."""
