"""Decides how much to draft, from measured costs and acceptance rates. It uses no torch, no Ray and no clock.

`controller.py` joins the parts, which are best read in this order:

- `costs.py` learns the seconds that a forward pass takes, and `rates.py` learns how often draft tokens are accepted.
- `forecast.py` turns both into tokens a second, for each overlap mode and draft length.
- `feedback.py` corrects the forecasts by what each mode has really delivered.
- `pricing.py` turns the best forecast into the prices that a worker applies to each draft token.
- `policies/` holds the rules for a draft's length, of which the setting `speculation.policy` chooses one.
"""
