"""Each benchmark's method, as the end of its `--help`. Click does not wrap a block after `\\b`."""

FLEET = """
Pages are generated at 1000 by 1288, no question comes twice, and hits are from the engines' own
counters. For your own engines, choose --pages above what one holds and below what all do. Engines
that cannot be reset get files that they have never seen: for vLLM, the same pictures with new bytes
after their end. To reset those that it starts, it sets VLLM_SERVER_DEV_MODE=1.

A clip is 44 s of H.264 at 640 by 480 and 30 frames a second, in about 4 MB. A screenshot is a PNG
of a web shop at 1920 by 1080, in about 0.5 MB. Agents send their whole history on each turn, with
scripted actions. Peers run their default policies. A wait lasts until the first token. The API
servers' CPU is read only from vLLM engines that the benchmark starts, and leaves out the processes
that run the model. `limpet bench random-model DIR --thin` writes a model that takes video, and is
quick enough on a CPU to show that cost.

vllm-dp starts after the other engines have stopped, with their flags, GPUs and cores. Answers and
their first logprobs are compared with its own, or else with the first contender's. On a CPU, set
VLLM_CPU_OMP_THREADS_BIND to lists such as 0-3|4-7 to bind both fleets alike.

--predict first calibrates replay on the first engine alone, in two ways: by `limpet check
--times-file` with a page, a screenshot and a clip, and by the access log of one short workload that
mixes the three. Neither sees a file of the cases. Each prediction is made before its case runs.
"""

PLACEMENT = """
Workloads and traces run on a model of vLLM on a GPU, whose constants are estimates. A step takes
up to 8,192 tokens and 256 answers. It lasts 10 ms, plus 50 us a token, 20 us for each image token
encoded, and 0.02 us for each token of context. KV memory holds 720,000 tokens, and the encoder
cache 16,384. Timed traffic is judged by the p90 wait for a first token, over its last two thirds.
Other traffic is judged by requests a second, over its middle 80%.

Before each engine, an API server with 8 threads on 4 cores decodes every file that it is sent, in
12 us for each token of an image and 150 us for each of a video. It keeps 400,000 tokens of them by
name. Only Limpet sends names, and the contender send-whole is Limpet without them. With --live,
nothing is decoded.

--overload has two engines. Agents add 2,040 tokens on each of 8 to 24 turns, and act for 1 to 4 s
between turns. The flood asks 4 questions about each of 1,000 pages, all at once.

\b
For an engine with B requests open and Q tokens queued, that lacks U of a prompt:
  least-loaded  takes the least B
  lmetric       the least (Q + U) * (B + 1)
  llm-d         the least Q + U, among engines that hold 80% of the prompt if any does

\b
A trace has one JSON object a line, gzipped or not, and spans at most 7 days.
Equal ids mean equal content, and a line needs images, blocks or in_tokens.
  t           seconds, on every line or none; each is put off by up to 3 s at random
  images      ids of images of 400 tokens, which come before the text
  blocks      ids of 512-token blocks of text; by default a system prompt and a question
  in_tokens   the length of the text; by default that of its blocks, or 30
  out_tokens  the length of the answer; by default 2 to 4

Shapes run on engines that are an LRU of images, with no metrics. Each reads one prompt at a time,
in 20 ms plus 120 ms for each missed image, and answers in 200 to 600 ms. Clients pause for up to
300 ms.

\b
  docqa, zipf           one of 260 pages; one of 2,000 images, Zipf 1.1
  logo_page, page_logo  a logo before or after one of 260 pages
  shuffled              one of 80 sets of 3 images, in any order
  rag                   3 of the 6 pages of one of 40 documents
  chat                  3 to 7 turns, each adding an image and sending all again
  agent                 8 to 16 turns, with all texts and the last 4 screenshots
  rollouts              4 equal requests at once, then a new image
  unique, hot           no image twice; one image always
  two_passes            260 new pages, twice
  ocr_then_two_passes   the same, after 2,500 pages that never return
  sliding               the last 4 screenshots, with no history
  scattered             any 3 of 240 pages

With --live, a fast clock magnifies the delay of sockets. A wait counts that delay at its real
length, but a rate includes it magnified, so "at equal delay" gives the best rival the same.
"""

SHARING = """
The job sends the ocr workload from all its sockets at once. Every question counts, from when it is
sent until its client sees a token, and rates are of the last two thirds. Times are on the model's
clock, and real delay in sockets and routers is magnified with it and not subtracted. On real
engines, every request is streamed and holds a new page.

throughput runs the real router on a virtual clock, against --max-in-flight 100000, and takes about
ten minutes. apart gives medians of 7 waits for a first token.
"""

OVERHEAD = """
Routers take turns on one core, before two engines that do nothing, with 16 connections. Limpet has
its default settings, vllm-router runs round robin, smg its default policy, and nginx reads no JSON.
Sizes are of the base64. Events are measured on 200 streams of 40 a second. A stall of the event
loop is taken as the slowest answer from /health meanwhile. In sent-once, the one engine presents
itself as vLLM, and the run fails unless new images come under a name and repeats by name alone.
"""

CAPACITY = """
At a low rate the scheduler's CPU goes mostly on wake-ups and health checks, so its cost for a
request is taken with the core full. In the large fleet, engines have 4 seats, and two named clients
keep 3,000 requests open. A projection counts scrapes as if they grew with the requests, and leaves
out accepting a new connection for each.
"""

CHAOS = """
An answer follows from its request's bytes, so each client knows what it must get. The routers have
512 open files and a budget of 16 MB. Up to four faults strike at once, in a seeded order, each for
up to 2 s. Engines hang, cut streams, fail, freeze, die, join and leave. Routers are paused, blocked
and replaced, and workers are frozen and killed. Clients flood, stall and read slowly. The engines
take files by name, as vLLM does, and keep only 64. A violation makes it exit with 1, and so does a
run in which no file went by name or no name missed.
"""

ENGINE = """
Both servers get the same greedy, streamed requests, and the run fails if they count a prompt's
tokens differently. Throughput is for text with 32-token answers, so that it measures batching and
not the cache. Neither is compiled.

\b
To measure a GPU with no download, write a 7B model with random weights (17 GB):
  limpet bench random-model random-7b
  limpet bench engine --model random-7b --device cuda --dtype bfloat16 --cores 4
"""
