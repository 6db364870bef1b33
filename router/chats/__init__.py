"""Chats: messages that are taken in order, each as a run that knows the ones before it."""
