"""Conversations: messages to a prompt, and a reply to content, reasoning and tool calls."""
