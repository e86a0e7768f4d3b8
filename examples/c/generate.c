/* Continues a prompt greedily. Prints the reply as it comes, and then its token ids. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <warploom/warploom.h>

enum { kMaxTokens = 16 };

static void check(const warploom_error* error) {
  if (error == NULL) return;
  fprintf(stderr, "%s\n", warploom_error_message(error));
  exit(1);
}

int main(int argc, char** argv) {
  if (argc != 3) {
    fprintf(stderr, "usage: %s MODEL PROMPT\n", argv[0]);
    return 2;
  }
  warploom_engine* engine;
  check(warploom_engine_open(argv[1], NULL, &engine));

  warploom_request request;
  check(warploom_request_init(engine, &request, sizeof request));
  request.text = argv[2];
  request.text_size = strlen(argv[2]);
  request.max_tokens = kMaxTokens;
  request.temperature = 0;
  uint64_t id;
  check(warploom_submit(engine, &request, &id));

  int32_t tokens[kMaxTokens];
  size_t count = 0;
  for (bool done = false; !done;) {
    warploom_event* event;
    check(warploom_wait(engine, id, WARPLOOM_FOREVER, &event));
    check(event->error);
    fwrite(event->text, 1, event->text_size, stdout);
    fflush(stdout);
    for (size_t i = 0; i < event->token_count; ++i) tokens[count++] = event->tokens[i];
    done = event->finish_reason != WARPLOOM_FINISH_NONE;
    warploom_event_free(event);
  }
  for (size_t i = 0; i < count; ++i) printf("%c%d", i == 0 ? '\n' : ' ', tokens[i]);
  printf("\n");
  warploom_engine_close(engine);
  return 0;
}
