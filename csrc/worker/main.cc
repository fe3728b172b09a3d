// Loads and runs a model in a process of its own, where an engine that crashes harms nobody.
#include "engines/registry.h"
#include "worker/serve.h"

int main(int argc, char** argv) { asyncnnfw::worker::serve(argc, argv, asyncnnfw::load_model); }
