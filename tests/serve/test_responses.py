import asyncio
from unittest.mock import AsyncMock

import pytest
from ray.exceptions import TaskCancelledError

from rayspec.serve.responses import wait_for_disconnect


@pytest.mark.parametrize("last", [{"type": "http.disconnect"}, TaskCancelledError()])
def test_a_client_has_left_when_serve_says_so_or_its_fetch_is_cancelled(last):
    asyncio.run(wait_for_disconnect(receive := AsyncMock(side_effect=[{"type": "http.request"}, last])))
    assert receive.await_count == 2


def test_any_other_error_is_no_hang_up():
    with pytest.raises(OSError):
        asyncio.run(wait_for_disconnect(AsyncMock(side_effect=OSError)))
