// The driver loader and the launchers. The kernels' results are tested with the CPU's cases.
#include <string>
#include <thread>

#include "../emulator/emulator.h"
#include "model.h"

namespace test {
namespace {

// Ordinals in the emulator
constexpr int32_t kTooOld = 10;
constexpr int32_t kUnused = 11;
constexpr int32_t kFirstJetson = 12;

dw_executor on_gpu(int32_t ordinal, void* stream = nullptr) {
  dw_executor executor{};
  executor.gpu = ordinal;
  executor.stream = stream;
  return executor;
}

Model small_model(size_t count = 2) {
  auto random = seeded(8);
  return Model(count, Parameter(9, Types{}).randomize(random));
}

void expect_failure(const dw_executor& executor, const char* cause, const char* remedy) {
  Model model = small_model();
  expect(Call(DW_ADAM, model).attempt(executor) == DW_FAILED, cause);
  const std::string message = dw_last_error();
  if (message.find(cause) == std::string::npos || message.find(remedy) == std::string::npos) {
    fail(message);
  }
  expect(model == small_model() && emulator_context_depth() == 0, "nothing left changed");
}

// Must come before any other use of the driver.
void check_first_use() {
  emulator_set_version(11080);
  expect_failure(on_gpu(0), "too old: it supports CUDA 11.8", "driver 525");
  emulator_set_version(12000);
  emulator_fail_once("cuInit", 100);
  expect_failure(on_gpu(0), "start CUDA", "nvidia-smi");

  for (const char* function : {"cuDevicePrimaryCtxRetain", "cuCtxPushCurrent_v2",
                               "cuModuleLoadData", "cuModuleGetFunction"}) {
    emulator_fail_once(function, 2);
    expect_failure(on_gpu(kUnused), "(2)", "out of memory");
  }
  int stream = 0;
  emulator_begin_capture(&stream);
  expect_failure(on_gpu(kUnused, &stream), "during a CUDA graph capture", "once before");
  emulator_end_capture();
  Model model = small_model();
  Call(DW_ADAM, model).run(on_gpu(kUnused));
}

const Case kFirstUse("a failure to load is explained, and not remembered", Where::kOnceAtStart,
                     [](const auto&) { check_first_use(); });

const Case kFailures("a failure gives its cause and remedy", Where::kGpu, [](const auto& executor) {
  expect_failure(on_gpu(kTooOld), "compute capability 5.2", "GTX 10");
  expect_failure(on_gpu(99), "find the GPU", "CUDA_VISIBLE_DEVICES");
  emulator_fail_once("cuLaunchKernel", 719);
  expect_failure(executor, "CUDA_ERROR_LAUNCH_FAILED", "Restart");

  Model model = small_model();
  Call call(DW_ADAM, model);
  call.rows[1].grad = static_cast<const char*>(call.rows[1].grad) + 1;
  expect(call.attempt(executor) == DW_BAD_ARGUMENT && model == small_model(),
         "odd address refused");
});

const Case kEveryCard("each card gets its image, context and stream", Where::kGpu, [](const auto&) {
  const std::array images{"sm_80", "sm_60", "sm_70",  "sm_75",  "sm_80",
                          "sm_80", "sm_90", "sm_100", "sm_120", "compute_120"};
  for (int32_t ordinal = 0; ordinal < std::ssize(images); ++ordinal) {
    dw_gpu gpu{};
    expect(dw_describe_gpu(ordinal, &gpu) == DW_OK, "a description");
    expect(std::string(gpu.image) == images[static_cast<size_t>(ordinal)], "the best image");
    Model model = small_model();
    dw_status status = DW_FAILED;
    std::thread([&] { status = Call(DW_LION, model).attempt(on_gpu(ordinal, &gpu)); }).join();
    expect(status == DW_OK && model != small_model(), "a step from a thread with no context");
    expect(emulator_last_gpu() == ordinal && emulator_last_stream() == &gpu, "that GPU's stream");
  }
});

// Of the four, only Orin has code in a default build, and only on Arm.
const Case kJetsons("a Jetson never gets a desktop cubin", Where::kGpu, [](const auto&) {
  const bool has_orin = std::string(dw_cuda_images()).find("sm_87") != std::string::npos;
  for (int32_t ordinal = kFirstJetson; ordinal < kFirstJetson + 4; ++ordinal) {
    dw_gpu gpu{};
    expect(dw_describe_gpu(ordinal, &gpu) == DW_OK, "a description");
    const bool has_code = has_orin && gpu.capability == 87;
    expect(std::string(gpu.image) == (has_code ? "sm_87" : ""), "its own image or none");
    if (!has_code) expect_failure(on_gpu(ordinal), "has code only for", "TORCH_CUDA_ARCH_LIST");
  }
});

const Case kFewLaunches("2000 tensors take few launches", Where::kGpu, [](const auto& executor) {
  Model model(2000, Parameter(0, Types{}));
  for (size_t i = 0; i < model.size(); i += 25) model[i] = Parameter(1, Types{});
  for (size_t i = 0; i < model.size(); ++i) model[i].group = static_cast<int32_t>(i % 2);
  dw_options other = kOptions;
  other.weight_decay = 0;
  const int64_t before = emulator_launches();
  Call(DW_ADAM, model, {kOptions, other}).run(executor);
  expect(emulator_launches() - before <= 38, "two groups that alternate, 55 to a launch");
});

const Case kCapture("a step can be captured and replayed", Where::kGpu, [](const auto& executor) {
  for (const int64_t rule : {DW_ADAM, DW_LION, DW_LAMB}) {
    Model eager = small_model();
    Call(rule, eager).run(executor);
    Call(rule, eager).run(executor);

    Model model = small_model();
    Call call(rule, model);
    emulator_begin_capture(&call);
    const dw_status status = call.attempt(on_gpu(executor.gpu, &call));
    emulator_end_capture();
    expect(status == DW_OK && model == small_model(), "nothing run yet");
    call.rows.clear();  // A graph must not need the host's arguments again.
    for (int replay = 0; replay < 2; ++replay) expect(emulator_replay() == 0, "a replay");
    expect(model == eager, "two steps");
  }
});

}  // namespace
}  // namespace test
