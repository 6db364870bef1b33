# The routed loop of loop.yaml, but `resolve` is an agent of the Claude Agent SDK, which reads the policy from a file.
# It needs the extra: pip install 'tierroute[agent-sdk]'
version: 1
module: desk.py
output: Decision
make_deps: open_desk
stand_in: stand_in  # Answers in place of the models under --simulate.
sandbox: {make_deps: open_desk, writes: [create_claim, issue_refund, escalate_to_human]}  # For `compare`.

budget: {usd: 0.50, seconds: 300}
permissions:
  allow: [create_claim, escalate_to_human]
  hold: [issue_refund]  # Only proposed until the last decision stands. With no allow rule, it then needs approval.
hooks:
  - {event: PreToolUse, matcher: create_claim, fn: guard_claims}
  - {event: PreToolUse, matcher: escalate_to_human, fn: hand_off_whole_chat}

steps:
  - name: triage
    kind: classify
    model: haiku
    effort: low
    prompt: [{file: prompts/policy.md}, {file: prompts/triage.md}]
    output: Draft
    budget: {usd: 0.01}
    next:  # A clarify matches no edge, so it costs one Haiku call. In a chat, the answer begins the next turn.
      - {to: resolve, when: {action: route}}
      - {to: review, when: {action: escalate}}
      - {to: give_up, on: error}

  - name: resolve
    kind: agent_sdk
    model: sonnet
    effort: medium
    max_tokens: 8192  # Thinking counts too. The budget pays for a second try if this runs out.
    prompt: [{file: prompts/resolve.md}, Our policy is policy.md in your working directory. Read it first.]
    builtins: [Read, Grep]
    files: prompts  # Each run works on a copy of this folder.
    output: Decision
    tools: [lookup_order, lookup_customer, create_claim, issue_refund]  # No hand-off: that would bypass the review.
    budget: {usd: 0.25, turns: 9}
    next:
      - {to: review, when: {action: escalate}}
      - {to: check_claim}
      - {to: give_up, on: error}

  - name: check_claim
    kind: function
    fn: check_claim
    next:
      - {to: resolve, on: error_rejected, max_visits: 1}
      - {to: give_up, on: error}

  - name: review
    kind: review
    model: opus
    effort: medium
    prompt: [{file: prompts/policy.md}, {file: prompts/review.md}]
    output: Draft
    budget: {usd: 0.24}
    send_back: resolve
    next:
      - {to: hand_off, when: {action: escalate}}
      - {to: resolve, max_visits: 1}  # Opus put its own draft in place, and has no tools to carry it out.
      - {to: give_up}                 # Sonnet and Opus still disagree.
      - {to: give_up, on: error}

  - name: give_up
    kind: function
    fn: give_up
    next: hand_off

  - name: hand_off
    kind: call
    tool: escalate_to_human
    arguments: {reason: {ref: previous.reason}, message: {ref: message}, facts: {ref: facts_block}}
    keep_output: true  # The run ends with the decision, not with the tool's result.
