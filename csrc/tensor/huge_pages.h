// Maps large results on huge pages, for as long as that is quicker on this machine.
#pragma once

#include <cstddef>

namespace fastops {

// For memory whose contents do not matter yet.
void prefer_huge_pages(void* data, size_t bytes);

}  // namespace fastops
