#include "api/counters.h"
#include "cpu/isa.h"
#include "deepwheel.h"

int32_t dw_abi_version() { return DW_ABI_VERSION; }

void dw_describe(dw_info* info) {
  if (info == nullptr) return;
  *info = {
      .default_isa = static_cast<int32_t>(dw::cpu::default_isa()),
      .usable_isas = dw::cpu::usable_isas(),
      .optimizer_calls = dw::optimizer_calls,
      .inference_calls = dw::inference_calls,
      .graph_replays = dw::graph_replays,
      .quantizer_calls = dw::quantizer_calls,
      .file_transfers = dw::file_transfers,
      .checksum_calls = dw::checksum_calls,
  };
}
