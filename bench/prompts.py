"""Prompts for timing speculation, written for this benchmark. A name starts with the kind of work."""

_REPORT = """\
The town library at Marlow Bridge reopened in March after fourteen months of repairs. A burst pipe had \
flooded the ground floor, ruining about nine thousand books and most of the wiring. The council first \
planned to sell the building, but changed its mind after four thousand residents signed a petition. The \
work cost 1.2 million pounds, a third of which came from donations. The new layout moves the children's \
section upstairs, adds twelve desks with power sockets, and turns the old boiler room into a workshop \
with sewing machines and a 3D printer. Visits in the first quarter were 40 percent higher than before the \
flood, although loans of printed books rose by only 6 percent. The head librarian, who has worked there \
since 1998, says that most newcomers are students and people who work from home. Opening hours are still \
shorter than they were ten years ago, and the council has said that it will review them in the autumn, \
when it sets next year's budget."""

_MEETING = """\
Ana: The release is planned for Friday, but the payment tests still fail about one time in five.
Ben: I looked yesterday. They fail when the sandbox is slow, so it is probably our timeout and not a real bug.
Ana: Probably is not good enough for payments. Can you confirm it by Wednesday?
Ben: Yes, if someone takes over the translation review.
Chloe: I can do that. I also need a decision on the old export format. Eleven customers still use it.
Ana: Keep it for one more release, and send them a notice this week.
Chloe: Fine. The help pages are finished except for the screenshots.
Ben: Those should wait until the new icons are merged tomorrow.
Ana: Then we meet again on Thursday morning and decide whether Friday still holds."""

_LETTER = """Dear Ms Okafor,

Thank you for you're letter of 3 May. We are sorry to hear that the dining table arived with a scratch on \
its top, and that two of the six chairs was missing from the delivery. Our warehouse has found the \
chairs, and they will be send to you on Monday at no extra cost. As for the table, we can either replace \
it or refund fifteen percent of the price, whichever you prefer. Please let us know you're choice by the \
end of the month.

Yours sincerely,
Customer Service"""

_FUNCTION = """def summarize(data):
    totals = {}
    for row in data:
        if row["status"] != "paid":
            continue
        name = row["customer"].strip().lower()
        totals[name] = totals.get(name, 0) + row["quantity"] * row["price"]
    best = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    for name, total in best[:10]:
        print(f"{name:<20} {total:>10.2f}")
    return totals"""

_SETTINGS = """{
  "name": "inventory-service",
  "port": 8080,
  "database": {"host": "db.internal", "user": "inventory", "pool_size": 10, "timeout_seconds": 30},
  "cache": {"enabled": true, "size_megabytes": 256, "expiry_minutes": 15},
  "logging": {"level": "info", "format": "json", "keep_days": 14},
  "features": ["barcode_scanning", "low_stock_alerts", "weekly_reports"]
}"""

PROMPTS = {
    "chat: seasons": "Why do we have seasons? Explain it in detail.",
    "chat: interview": "I have a job interview next week and I am nervous. How should I prepare?",
    "chat: bread": "What is the difference between baking bread with yeast and with sourdough?",
    "story: lighthouse": "Write a story about a lighthouse keeper who finds a locked box on the beach.",
    "story: robot": "Tell a long bedtime story about a small robot who is afraid of rain.",
    "code: cache": "Write a Python class for a least-recently-used cache with get and put methods.",
    "code: words": "Write a JavaScript function that returns the ten most common words of a text.",
    "editing: letter": f"Correct the spelling and grammar, and give the whole letter again.\n\n{_LETTER}",
    "editing: rename": f"Rename `data` to `orders` and show the function.\n\n```python\n{_FUNCTION}\n```",
    "editing: settings": f"```json\n{_SETTINGS}\n```\n\nRewrite this JSON with the port set to 9090.",
    "summary: report": f"{_REPORT}\n\nSummarize this report in one paragraph.",
    "summary: meeting": f"{_MEETING}\n\nSummarize this meeting and list who does what.",
}
