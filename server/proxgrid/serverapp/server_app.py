"""The program that the server runs."""

from collections.abc import Callable

from proxgrid.app import Context
from proxgrid.app.errors import ProxgridError
from proxgrid.app.lifespan import HasLifespan
from proxgrid.serverapp.grid import Grid

Main = Callable[[Grid, Context], None]


class ServerApp(HasLifespan):
    def __init__(self) -> None:
        super().__init__()
        self._main: Main | None = None

    def main(self) -> Callable[[Main], Main]:
        """Register the function that drives the run. After a crash it runs again from its top."""

        def register(function: Main) -> Main:
            if self._main is not None:
                raise ValueError("the server app already has an @app.main() function")
            self._main = function
            return function

        return register

    def __call__(self, grid: Grid, context: Context) -> None:
        if self._main is None:
            raise ProxgridError("the server app has no @app.main() function")
        with self._lifespan(context):
            self._main(grid, context)
