class OutputProcessor:
    def __init__(self):
        self.requests = set()

    def add_request(self, request):
        self.requests.add(request)

    def process_outputs(self, outputs):
        self.requests -= set(outputs)

    def abort_requests(self, requests):
        self.requests -= set(requests)

    def has_unfinished_requests(self):
        return bool(self.requests)
