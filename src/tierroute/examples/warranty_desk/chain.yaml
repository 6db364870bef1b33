# The fixed chain: parse, look up, classify, reply. It has the policy, the tools and the hand-off of loop.yaml,
# but this file decides which tool runs when, and nothing is reviewed.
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
  - name: parse
    kind: classify
    model: haiku
    effort: low
    prompt: [{file: prompts/policy.md}, {file: prompts/parse.md}]
    output: Parsed
    facts: [order_id, email]  # As the customer's claims. Only a tool can confirm a fact.
    budget: {usd: 0.01}
    next:
      - {to: classify, when: {order_id: null}}
      - {to: find_order, when: {email: null}}
      - {to: find_customer}
      - {to: give_up, on: error}

  - name: find_customer
    kind: call
    tool: lookup_customer
    arguments: {email: {ref: parse.email}}
    next:
      - {to: find_order}
      - {to: find_order, on: error}

  - name: find_order
    kind: call
    tool: lookup_order
    arguments: {order_id: {ref: parse.order_id}}
    next:
      - {to: classify}
      - {to: classify, on: error}  # It is shown the error, so it can ask about an id that was not found.

  - name: classify
    kind: classify
    model: sonnet
    effort: medium
    max_tokens: 8192  # Thinking counts too. The budget pays for a second try if this runs out.
    prompt: [{file: prompts/policy.md}, {file: prompts/classify.md}]
    output: Plan
    budget: {usd: 0.25}
    next:  # A clarify matches no edge: its question is the reply.
      - {to: hand_off, when: {action: escalate}}
      - {to: reply, when: {queue: deny}}
      - {to: refund, when: {action: route, refund_usd: {gt: 0}}}
      - {to: open_claim, when: {action: route}}
      - {to: give_up, on: error}

  - name: refund
    kind: call
    tool: issue_refund
    arguments: {order_id: {ref: facts.order_id}, amount: {ref: classify.refund_usd}}
    next:
      - {to: open_claim}
      - {to: open_claim, on: error}  # A refund that cannot even be proposed does not stop the claim.

  - name: open_claim
    kind: call
    tool: create_claim
    arguments: {order_id: {ref: facts.order_id}, queue: {ref: classify.queue}, defect: {ref: classify.defect}}
    next:
      - {to: reply}
      - {to: give_up, on: error}

  - name: reply
    kind: prompt
    model: haiku
    effort: low
    prompt: [{file: prompts/policy.md}, {file: prompts/reply.md}]
    budget: {usd: 0.01}
    next:
      - {to: assemble}
      - {to: give_up, on: error}

  - name: assemble
    kind: function
    fn: assemble

  - name: give_up
    kind: function
    fn: give_up
    next: hand_off

  - name: hand_off
    kind: call
    tool: escalate_to_human
    arguments: {reason: {ref: previous.reason}, message: {ref: message}, facts: {ref: facts_block}}
    keep_output: true  # The run ends with the decision, not with the tool's result.
