#pragma once

namespace floe {

// From now on SIGUSR1, SIGTERM and SIGINT are only noted. A second SIGINT ends the process, as an impatient user wants.
void catch_stop_signals();
bool stop_was_signalled();

}  // namespace floe
