#pragma once

namespace warploom {

// Which of the processes that mpirun started this is.
struct Launch {
  int process = 0;
  int processes = 1;
  int on_this_host = 1;
  int index_on_this_host = 0;
};

// From mpirun's environment. One process if there is none.
Launch mpi_launch();

}  // namespace warploom
