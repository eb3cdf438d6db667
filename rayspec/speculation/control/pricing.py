"""Turns a forecast into prices, by which a worker judges each draft token without asking the controller.

A price is in tokens: it is the number of tokens that the same time would have yielded otherwise.

    price = forecast rate (tokens a second) * seconds added to the round

At 50 tokens a second, a draft token that adds 4 ms costs 0.2 tokens. It pays if its chance of acceptance is over 20%.
"""

import numpy as np

from rayspec.protocol import DraftBudget
from rayspec.speculation.control.forecast import Forecast, Rounds


def set_drafting_prices(budget: DraftBudget, rounds: Rounds, forecast: Forecast) -> None:
    """Set the prices at which the draft model stops extending a draft."""
    draft_cost = rounds.draft
    if draft_cost is None or forecast.length == 0:
        return

    # A draft pass is split into the seconds that each row adds, and the seconds that are paid however few rows run.
    batch_size = forecast.batch_size
    draft_row_seconds = draft_cost.row_slope(batch_size) + draft_cost.context_token * rounds.draft_context
    draft_pass_seconds = draft_cost.seconds(batch_size, batch_size * rounds.draft_context)
    fixed_pass_seconds = draft_pass_seconds - batch_size * draft_row_seconds

    longer_seconds = rounds.verifying(batch_size, forecast.size + 0.5)
    shorter_seconds = rounds.verifying(batch_size, forecast.size - 0.5)
    verify_row_seconds = (longer_seconds - shorter_seconds) / batch_size

    token_seconds = forecast.draft_weight * draft_row_seconds + forecast.verify_weight * verify_row_seconds
    budget.mean_chance = rounds.level_chance(forecast.is_tree)
    budget.token_price = forecast.rate * token_seconds
    if forecast.overlap != "batches":  # With two batches, the other batch's verification hides a further pass.
        budget.pass_price = forecast.rate * fixed_pass_seconds


def set_verifying_prices(budget: DraftBudget, rounds: Rounds, forecast: Forecast) -> None:
    """Set the prices that a draft token must cover to be verified, and the gain that a lookup's draft must beat."""
    target_cost = rounds.target
    budget.target_cost = target_cost
    budget.time_price = forecast.rate * forecast.verify_weight
    budget.attention_seconds = target_cost.attention_slope(rounds.context)

    typical_rows = forecast.batch_size * (1 + forecast.drafted_share * forecast.size)
    typical_row_seconds = target_cost.row_slope(typical_rows)
    budget.row_price = budget.time_price * (typical_row_seconds + budget.attention_seconds)

    # A pass with few rows is limited by reading the weights, so a draft's first tokens cost less than its last tokens.
    if forecast.overlap == "none":
        rows_before_token = forecast.batch_size * np.arange(1, len(budget.discounts) + 1)
        seconds_saved = np.maximum(typical_row_seconds - target_cost.row_slope(rows_before_token), 0)
        budget.discounts = budget.time_price * seconds_saved

    budget.model_gain = _model_gain(budget, rounds, forecast)


def _model_gain(budget: DraftBudget, rounds: Rounds, forecast: Forecast) -> float:
    """Return the accepted tokens of the draft model's typical draft, less the prices of verifying and drafting it."""
    chance = rounds.level_chance(forecast.is_tree)
    num_accepted = sum(chance**level for level in range(1, forecast.length + 1))

    verifying_price = forecast.size * budget.row_price - float(budget.discounts[: forecast.size].sum())
    draft_seconds = rounds.drafting(forecast.batch_size, forecast.length)
    drafting_price = forecast.rate * forecast.draft_weight * draft_seconds / forecast.batch_size
    return max(0.0, num_accepted - verifying_price - drafting_price)
