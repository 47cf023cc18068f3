"""A library loan across five services, orchestrated and choreographed.

Run it with `python -m amends_demo.library`. `work.py` holds what each service does, and both
styles call it: `orchestrated.py` through a plan, `choreographed.py` through events.
"""
