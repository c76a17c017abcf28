"""The rules for softmax, log_softmax and logsumexp."""
