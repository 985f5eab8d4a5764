// A tenant that does as each line of its input says, and answers each with a line.

#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

using Clock = std::chrono::steady_clock;

constexpr unsigned MULTIPLIER = 1664525, INCREMENT = 1013904223;
constexpr int BLOCKS = 128, THREADS = 128, KERNELS_IN_GRAPH = 100;
constexpr size_t MIB = 1 << 20, COPY_BYTES = 2048 * MIB;
constexpr uint64_t PATTERN = 0x5ec2e75ec2e75ec2;

#define CHECK(call)                                                        \
    if (cudaError_t error = (call)) {                                      \
        std::fprintf(stderr, "%s gave %s\n", #call, cudaGetErrorName(error)); \
        std::_Exit(1);                                                     \
    }

// Work of a fixed amount, whose result depends on every launch so far.
__global__ void churn(unsigned *cells, unsigned multiplier, int rounds, volatile unsigned *done) {
    unsigned index = blockIdx.x * THREADS + threadIdx.x, value = cells[index];
    for (int round = 0; round < rounds; round++) value = value * multiplier + INCREMENT;
    cells[index] = value;
    if (index == 0) *done = ++cells[BLOCKS * THREADS];
}

// Endless as far as any test waits, but it cannot outlast a broken one by much.
__global__ void spin() {
    uint64_t start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (now - start < 60'000'000'000);
}

// One long kernel of the same work, which says how far it has come in units of `rounds`.
__global__ void marathon(unsigned *cells, unsigned multiplier, int rounds, unsigned units, volatile unsigned *done) {
    unsigned index = blockIdx.x * THREADS + threadIdx.x, value = cells[index];
    for (unsigned unit = 1; unit <= units; unit++) {
        for (int round = 0; round < rounds; round++) value = value * multiplier + INCREMENT;
        if (index == 0) *done = unit;
    }
    cells[index] = value;
}

__global__ void write_through(int *pointer) { *pointer = 1; }

__global__ void paint(uint64_t *words, size_t count) {
    for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x)
        words[at] = PATTERN;
}

__global__ void search(const uint64_t *words, size_t count, unsigned long long *found) {
    unsigned long long own = 0;
    for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x)
        own += words[at] == PATTERN;
    if (own) atomicAdd(found, own);
}

// What `churn` makes of zero in this many rounds, by repeated squaring.
unsigned churned(uint64_t rounds) {
    unsigned value = 0, multiplier = MULTIPLIER, increment = INCREMENT;
    for (; rounds; rounds >>= 1) {
        if (rounds & 1) value = value * multiplier + increment;
        increment *= multiplier + 1;
        multiplier *= multiplier;
    }
    return value;
}

enum Form { KERNELS, GRAPHS, COPIES, MARATHON };

// Keeps the GPU supplied with one kind of work until it is stopped.
class Load {
    unsigned *cells, *done;
    char *buffer = nullptr;
    cudaStream_t stream;
    std::atomic<bool> stopping;
    std::thread thread;
    uint64_t launched;
    int rounds;

    void launch() { churn<<<BLOCKS, THREADS, 0, stream>>>(cells, MULTIPLIER, rounds, done); }

    void supply(int form, unsigned most_queued) {
        cudaGraphExec_t replay = nullptr;
        if (form == COPIES && !buffer) CHECK(cudaMalloc(&buffer, 2 * COPY_BYTES));
        if (form == GRAPHS) {
            cudaGraph_t graph;
            CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
            for (int kernel = 0; kernel < KERNELS_IN_GRAPH; kernel++) launch();
            CHECK(cudaStreamEndCapture(stream, &graph));
            CHECK(cudaGraphInstantiate(&replay, graph));
        }
        if (form == MARATHON) {
            marathon<<<BLOCKS, THREADS, 0, stream>>>(cells, MULTIPLIER, rounds, launched = most_queued, done);
            return;
        }
        while (!stopping) {
            if (launched - count() >= most_queued) {
                std::this_thread::sleep_for(std::chrono::milliseconds(1));
            } else if (form == GRAPHS) {
                CHECK(cudaGraphLaunch(replay, stream));
                launched += KERNELS_IN_GRAPH;
            } else {
                if (form == COPIES) CHECK(cudaMemcpyAsync(buffer, buffer + COPY_BYTES, COPY_BYTES, cudaMemcpyDefault, stream));
                launch();
                launched++;
            }
        }
    }

public:
    Load() {
        CHECK(cudaMalloc(&cells, (BLOCKS * THREADS + 1) * sizeof *cells));
        CHECK(cudaMallocHost(&done, sizeof *done));
        CHECK(cudaStreamCreate(&stream));
    }

    unsigned count() const { return *static_cast<volatile unsigned *>(done); }

    void begin(int rounds_in_kernel, int form, unsigned most_queued) {
        CHECK(cudaMemsetAsync(cells, 0, (BLOCKS * THREADS + 1) * sizeof *cells, stream));
        rounds = form == COPIES ? 1 : rounds_in_kernel, launched = *done = 0, stopping = false;
        thread = std::thread(&Load::supply, this, form, most_queued);
    }

    bool end_with_right_results() {
        stopping = true;
        thread.join();
        std::vector<unsigned> results(BLOCKS * THREADS);
        CHECK(cudaMemcpy(results.data(), cells, results.size() * sizeof *cells, cudaMemcpyDefault));
        return count() == launched &&
               results == std::vector<unsigned>(results.size(), churned(launched * rounds));
    }
};

// Takes all that it can get. Prints the bytes, and then the error from each way of taking more.
void exhaust() {
    size_t taken = 0;
    void *pointer;
    for (size_t piece : {256 * MIB, 2 * MIB})
        while (cudaMalloc(&pointer, piece) == cudaSuccess) taken += piece;
    size_t pitch;
    std::cout << taken << ' ' << cudaMalloc(&pointer, 64 * MIB) << ' '
              << cudaMallocPitch(&pointer, &pitch, MIB, 64) << ' '
              << cudaMallocAsync(&pointer, 64 * MIB, 0) << ' '
              << cudaDeviceSetLimit(cudaLimitStackSize, 8192);
    cudaGetLastError();
}

// Gives back the last 512 MiB of its quota and takes them again, until its input has another line.
// Prints how often it did, and how often that failed.
void churn_at_the_limit() {
    void *last, *other;
    CHECK(cudaMalloc(&last, 512 * MIB));
    for (size_t piece : {256 * MIB, 2 * MIB})
        while (cudaMalloc(&other, piece) == cudaSuccess) {}
    std::atomic<bool> is_over(false);
    std::thread listener([&] {
        std::string word;
        std::cin >> word;
        is_over = true;
    });
    std::cout << "full" << std::endl;
    unsigned times = 0, failures = 0;
    for (; !is_over; times++) {
        CHECK(cudaFree(last));
        if (cudaMalloc(&last, 512 * MIB)) last = nullptr, failures++;
    }
    listener.join();
    std::cout << times << ' ' << failures;
}

void copy_for_ever() {
    void *host, *device;
    CHECK(cudaMallocHost(&host, 256 * MIB));
    CHECK(cudaMalloc(&device, 256 * MIB));
    for (bool is_first = true;; is_first = false) {
        CHECK(cudaMemcpyAsync(device, host, 256 * MIB, cudaMemcpyDefault));
        CHECK(cudaMemcpyAsync(host, device, 256 * MIB, cudaMemcpyDefault));
        if (is_first) std::cout << "copying" << std::endl;
        CHECK(cudaDeviceSynchronize());
    }
}

// Counts the pattern's words in new memory, after painting it if asked to.
void inspect(size_t bytes, bool paints) {
    uint64_t *words;
    unsigned long long *sum, found;
    CHECK(cudaMalloc(&words, bytes));
    if (paints) paint<<<128, 1024>>>(words, bytes / sizeof *words);
    CHECK(cudaMalloc(&sum, sizeof *sum));
    CHECK(cudaMemset(sum, 0, sizeof *sum));
    search<<<128, 1024>>>(words, bytes / sizeof *words, sum);
    CHECK(cudaMemcpy(&found, sum, sizeof *sum, cudaMemcpyDefault));
    CHECK(cudaFree(words));
    std::cout << found;
}

// Keeps the memory that it is first asked for, and writes all of it each time.
void hold(size_t bytes) {
    static void *memory;
    if (!memory) CHECK(cudaMalloc(&memory, bytes));
    CHECK(cudaMemset(memory, 1, bytes));
    CHECK(cudaDeviceSynchronize());
}

// Prints the bytes of a handle of new memory that starts with the pattern.
void export_pattern() {
    void *memory;
    cudaIpcMemHandle_t handle;
    CHECK(cudaMalloc(&memory, 2 * MIB));
    CHECK(cudaMemcpy(memory, &PATTERN, sizeof PATTERN, cudaMemcpyDefault));
    CHECK(cudaIpcGetMemHandle(&handle, memory));
    for (char byte : handle.reserved) std::cout << int(byte) << ' ';
}

// Reads such bytes, and prints the error from opening them and whether it has found the pattern.
void import_pattern() {
    void *memory;
    uint64_t first = 0;
    cudaIpcMemHandle_t handle;
    for (char &byte : handle.reserved) {
        int value;
        std::cin >> value;
        byte = value;
    }
    cudaError_t error = cudaIpcOpenMemHandle(&memory, handle, cudaIpcMemLazyEnablePeerAccess);
    if (!error) CHECK(cudaMemcpy(&first, memory, sizeof first, cudaMemcpyDefault));
    std::cout << error << ' ' << (first == PATTERN);
}

int main() {
    if (cudaError_t error = cudaFree(nullptr)) return std::printf("%d\n", error), 0;
    Load load;
    std::cout << 0 << std::endl;
    for (std::string order; std::cin >> order; std::cout << std::endl) {
        if (order == "begin") {
            int rounds, form, most_queued;
            std::cin >> rounds >> form >> most_queued;
            load.begin(rounds, form, most_queued);
        } else if (order == "count") {
            std::cout << load.count() << ' ' << Clock::now().time_since_epoch().count();
        } else if (order == "end") {
            std::cout << (load.end_with_right_results() ? "right" : "wrong");
        } else if (order == "exhaust") {
            exhaust();
        } else if (order == "limit") {
            churn_at_the_limit();
        } else if (order == "fault" || order == "spin") {
            if (order == "spin") spin<<<BLOCKS, THREADS>>>();
            else write_through<<<1, 1>>>(nullptr);
            std::cout << cudaDeviceSynchronize();
        } else if (order == "export") {
            export_pattern();
        } else if (order == "import") {
            import_pattern();
        } else if (order == "copy") {
            copy_for_ever();
        } else if (order == "hold") {
            size_t bytes;
            std::cin >> bytes;
            hold(bytes);
        } else if (order == "paint" || order == "search") {
            size_t bytes;
            std::cin >> bytes;
            inspect(bytes, order == "paint");
        } else {
            return std::fprintf(stderr, "unknown order %s\n", order.c_str()), 2;
        }
    }
    std::_Exit(0);
}
